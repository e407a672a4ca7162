"""What builds missing states and follows a source, beside a running engine."""
