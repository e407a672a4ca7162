"""Which state serves a request, and which states stay in memory."""
