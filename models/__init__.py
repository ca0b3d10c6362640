"""Profiles, and the three models of an audit: reader, verbalizer and judge."""
