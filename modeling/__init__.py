"""Everything that ships to the Hub as remote code. Flat, because transformers only follows sibling imports."""
