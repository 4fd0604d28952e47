"""Load for a server of your own, from users who sometimes hang up.

locust -f examples/locustfile.py --headless -u 8 -r 8 -t 30s -H http://127.0.0.1:8000
"""

import random

from locust import HttpUser, between, task

ROUTE = "/v1/chat/completions"
TOPICS = ["a river", "a king", "a garden", "a machine"]


def question(**fields):
    return {"messages": [{"role": "user", "content": f"Tell me about {random.choice(TOPICS)}."}], **fields}


class Chatter(HttpUser):
    wait_time = between(0.1, 0.5)

    def on_start(self):
        self.ask()
        self.hang_up()

    @task(3)
    def ask(self):
        self.client.post(ROUTE, json=question(max_tokens=32), name="whole answer")

    @task
    def hang_up(self):
        response = self.client.post(
            ROUTE, json=question(stream=True, ignore_eos=True), stream=True, name="hang-up"
        )
        if response.ok:
            next(response.iter_lines())
            response.close()
