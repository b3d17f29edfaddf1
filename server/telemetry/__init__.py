"""What the server reports about itself: metrics, traces, the event log and the console."""
