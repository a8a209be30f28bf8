"""What every stage that trains shares: batches, and the update."""
