"""The wire types: events, rows, summaries, queue usage and alerts."""
