"""What people read: every view derives from a record."""
