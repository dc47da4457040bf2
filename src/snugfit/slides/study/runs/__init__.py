"""What a run stores, in its folder or in an export."""
