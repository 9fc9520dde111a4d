"""Plain tables drawn for people: in a terminal, as plots, as reports and as the viewer's page."""
