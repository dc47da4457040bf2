"""What a model predicts: classes, grades, numbers or survival."""
