"""`make bench`: what tallygate costs, beside other proxies, in one run. Only the ratios carry to another machine."""
