"""Local Kafka, the simulated cluster and the demo."""
