"""Reading studies set what people did with a text beside what a model predicts."""
