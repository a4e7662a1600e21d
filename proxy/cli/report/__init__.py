"""The parts of `tallygate usage`: reading periods, choosing columns, and writing them out."""
