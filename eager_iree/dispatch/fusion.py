from .plan import Job


class Region:
    def __init__(self, job: Job) -> None:
        self.jobs = [job]

    def add(self, job: Job) -> bool:
        return False

    def close(self) -> list:
        return self.jobs
