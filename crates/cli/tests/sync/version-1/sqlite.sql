-- A dump of the tables that release 0.2.0 made and filled.
CREATE TABLE quota_entries (
            account TEXT NOT NULL,
            kind TEXT NOT NULL,
            request_id TEXT NOT NULL,
            amount INTEGER NOT NULL,
            at TEXT NOT NULL,
            parts TEXT NOT NULL,
            PRIMARY KEY (account, request_id, kind, amount)) WITHOUT ROWID;
INSERT INTO quota_entries VALUES('quota:remain:7:1','charge','a',15,'2027-01-04 13:48:43.289','[["quota",0,15]]');
INSERT INTO quota_entries VALUES('quota:remain:7:1','refund','a',-7,'2027-01-04 13:48:43.289','[["quota",0,-7]]');
INSERT INTO quota_entries VALUES('quota:remain:7:1','settle','b',20,'2027-01-04 13:48:43.289','[["quota",0,20]]');
INSERT INTO quota_entries VALUES('quota:remain:7:1','charge','é\x00',1,'2027-01-04 13:48:43.289','[["quota",0,1]]');
CREATE TABLE quota_usage (
            account TEXT NOT NULL,
            grant_name TEXT NOT NULL,
            period INTEGER NOT NULL,
            used INTEGER NOT NULL CONSTRAINT used_is_out_of_range CHECK (typeof(used) = 'integer'),
            PRIMARY KEY (account, grant_name, period)) WITHOUT ROWID;
INSERT INTO quota_usage VALUES('quota:remain:7:1','quota',0,29);
CREATE TABLE quota_schema (version INTEGER PRIMARY KEY);
INSERT INTO quota_schema VALUES(1);
