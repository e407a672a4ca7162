"""What any part may use: errors, options, sizes and text, and the identity of weights."""
