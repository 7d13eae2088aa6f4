"""The config's keys, a group to a file, each with the checks that concern it alone."""
