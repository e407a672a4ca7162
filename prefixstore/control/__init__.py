"""How live processes find and ask each other, through a store's `run` folder."""
