"""The engine for programs that do not run on trio: a blocking *face* and an asyncio one.

Both run the real `Engine` on a thread of its own, and reach it through a `Portal`.
"""
