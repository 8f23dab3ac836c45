"""--time_limit: the most accurate model that the time buys."""
