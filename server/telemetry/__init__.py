"""What the server reports about itself: metrics, spans, the event log and the live page."""
