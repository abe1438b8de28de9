"""Sources of events: YARN's REST API and its logs."""
