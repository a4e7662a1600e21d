"""tallygate: a transparent metering reverse proxy.

A request takes five steps (handler.py): identify, inspect, reserve, relay, settle. docs/architecture.md has the map.
"""
