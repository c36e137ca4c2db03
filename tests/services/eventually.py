import asyncio


async def eventually(condition):
    """Wait until `condition()` holds. The limit only turns a hang into a failure."""
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
