"""From a table or a caller's list to `Documents`: columns, checks for slips, conversations, and then tokens."""
