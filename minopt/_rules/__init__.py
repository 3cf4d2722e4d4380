"""Update rules, one family a file, each on a single array."""
