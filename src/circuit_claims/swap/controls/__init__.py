"""The measurements and statistics behind the claims that go beyond the post."""
