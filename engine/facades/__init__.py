"""The engine for programs that do not run on trio: a blocking face and an asyncio one."""
