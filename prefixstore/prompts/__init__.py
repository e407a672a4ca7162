"""Reading what users wrote, and finding the tokens that all requests to a prompt share."""
