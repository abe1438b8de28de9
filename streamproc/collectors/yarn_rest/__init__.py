"""`collect yarn`: containers and queue capacities from YARN's REST API."""
