"""From the files that people have to sequences of tokens."""
