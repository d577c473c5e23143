"""Programs that show how to use jbs. Run them from the repository's root, after `pip install -e ".[examples]"`."""
