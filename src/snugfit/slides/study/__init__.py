"""From a label sheet to a model, its predictions and its heat maps: what the commands do."""
