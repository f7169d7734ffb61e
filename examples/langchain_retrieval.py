"""Finds the passage that bears on a question, and answers from it, with one server.

pipeline-run -m MODEL --encoder sentence-transformers/all-MiniLM-L6-v2 --serve 8080
pip install langchain-openai numpy
python examples/langchain_retrieval.py [URL]
"""

import os
import sys

from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

PASSAGES = [
    "The ferry to Kestrel Bay stops running in December, when the harbour freezes.",
    "The island's school has eleven pupils and one teacher.",
    "A nurse flies in every second Thursday, and brings the post with her.",
    "The lighthouse was built in 1884, and has run on solar power since 2009.",
]
QUESTION = "How many children study on the island?"

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080/v1"
server = {"base_url": url, "api_key": os.environ.get("PIPELINE_API_KEY", "none")}

store = InMemoryVectorStore.from_texts(PASSAGES, OpenAIEmbeddings(**server))
[found] = store.similarity_search(QUESTION, k=1)
print("Passage:", found.page_content)

chat = ChatOpenAI(**server, temperature=0, max_tokens=60)
print("Answer:", chat.invoke(f"{found.page_content}\n\nFrom that text: {QUESTION}").content)
