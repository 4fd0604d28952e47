"""Answers a question from documents with LangChain. One creche server embeds, and another writes.

pip install langchain-openai
creche serve sentence-transformers/all-MiniLM-L6-v2 --port 8001
creche serve HuggingFaceTB/SmolLM2-360M-Instruct
python examples/retrieval.py [CHAT_URL EMBEDDINGS_URL]
"""

import sys

import httpx
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

DOCUMENTS = [
    "The library opens at nine, and is closed on Sundays.",
    "Bicycles go in the shed behind the gym. The shed's code is 4172.",
    "Lunch is served from noon until two in the great hall.",
]
QUESTION = "What is the code for the bicycle shed?"


def served_at(url):
    (card, *_) = httpx.get(f"{url}/v1/models").json()["data"]
    return {"base_url": f"{url}/v1", "model": card["id"], "api_key": "none"}


chat_url, embeddings_url = sys.argv[1:] or ("http://127.0.0.1:8000", "http://127.0.0.1:8001")
# Left on, the check would send the token ids of OpenAI's tokenizer in place of the text.
embeddings = OpenAIEmbeddings(**served_at(embeddings_url), check_embedding_ctx_length=False)
chat = ChatOpenAI(**served_at(chat_url), temperature=0, max_tokens=40)

(found,) = (
    InMemoryVectorStore.from_texts(DOCUMENTS, embeddings).as_retriever(search_kwargs={"k": 1}).invoke(QUESTION)
)
prompt = ChatPromptTemplate([("user", "{context}\n\nAnswer from the text above: {question}")])
print("Found:", found.page_content)
print("Answer:", (prompt | chat).invoke({"context": found.page_content, "question": QUESTION}).content)
