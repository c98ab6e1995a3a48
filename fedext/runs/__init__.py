"""A finished or running run, read back from its folder: its history, its rank among others, its devices' speeds."""
