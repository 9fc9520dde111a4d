"""From a scored corpus and rules to the kept documents and a report."""
