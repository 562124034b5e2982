"""What the ranks of one node share. It is all in memory that has no name, and ends with them.

meeting.py     hands that memory to each process of the same user that comes
rank_table.py  who is there, alive and awake
ranks.py       this process among them
cache.py       the chunks, and their index; mapping.py maps both
filling.py     reads what this rank has claimed, and waits for what others have
"""
