"""The evidence by sampling: importance, bridge and tempering, and the checks on what they found.

``integrate`` chooses the route. ``prior_mass`` turns its integral into an evidence.
"""
