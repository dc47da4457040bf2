"""`fit`, `report`, `release` and `plan`: joins capture, the planner and the runtime."""
