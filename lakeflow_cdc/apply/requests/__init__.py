"""Carries out the requests of the commands that change landed tables, such as `erase` and `verify --repair`.

Only apply may write a landed table. So such a command stores a request, and waits for the answer (`ops/requests.py`).

    protocol   Request, Access     what a command implements, and what apply gives it to work with
    runner     RequestRunner       carries out the waiting requests, one at a time, and stores their answers
    holds      BesideBatches       holds a request's targets, while the batches go on with all other tables
               WithoutBatches      does the same where no batch runs: after `apply --once`, or in the command itself
    listener   RequestListener     looks for requests in the process of the batches, even while no batch comes
"""
