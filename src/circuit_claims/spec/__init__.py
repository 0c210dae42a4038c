"""What users write and ask: studies, subjects, requests and options."""
