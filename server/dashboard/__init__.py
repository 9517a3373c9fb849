"""What the dashboard shows: the turns that were served, the memory that they hold, and the page itself.

- overview: Dashboard
- texts: Viewer
"""
