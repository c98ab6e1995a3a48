from fedext.wire import flower

collect_ignore_glob = [] if flower.knows_fleet_api() else ["test_*.py"]
