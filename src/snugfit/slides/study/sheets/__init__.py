"""Label sheets: their rows, their patients and their splits."""
