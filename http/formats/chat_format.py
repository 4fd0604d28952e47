from creche.engine.formats.chat_format import ChatFormat

__all__ = ["ChatFormat"]
