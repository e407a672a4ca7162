"""Each engine step's decisions. Plain records and a clock go in, and orders come out."""
