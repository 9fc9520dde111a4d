"""Files of any size, read a record at a time. A bad record is reported, and the next one is read."""
