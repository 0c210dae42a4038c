"""The report's figures for a swap study. Importing a module here imports matplotlib."""
