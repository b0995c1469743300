"""Keeps records for a while, in memory or in Redis. Stored responses live here."""
