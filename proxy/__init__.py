"""tallygate: a transparent metering reverse proxy.

A request takes six steps: identify, inspect, resolve, reserve, relay, settle. docs/architecture.md has the map.
"""
