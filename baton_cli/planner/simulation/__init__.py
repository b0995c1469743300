"""The real router and node state machines on a virtual clock. No model runs here."""
