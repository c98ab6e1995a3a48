"""A SuperNode that keeps each run's ClientApp loaded. All but `command` needs `flower.knows_fleet_api()`."""
