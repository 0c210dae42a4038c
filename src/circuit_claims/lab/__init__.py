"""What a claim test holds: a lab that measures or replays, its results, and outcomes."""
